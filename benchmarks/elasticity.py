"""The stress of the NAFEMS LE1 membrane on successive meshes.

Usage: python benchmarks/elasticity.py
"""

from gpfem.testing.elastic import LE1_ROUNDING, LE1_STRESS, compute_le1_stress

if __name__ == "__main__":
    print("| Element | Cells a side | Call | Stress, MPa | Holds 92.7 |\n" + "|---" * 5 + "|")
    for degree in (1, 2):
        for n in (8, 16, 32):
            for form in ("function", "matrices"):
                mean, std = compute_le1_stress(n, degree, form)
                inside = abs(mean - LE1_STRESS) <= 1.96 * std + LE1_ROUNDING
                print(f"| TriP{degree} | {n} | {form} | {mean:.2f} ± {1.96 * std:.2f} | {inside} |")
