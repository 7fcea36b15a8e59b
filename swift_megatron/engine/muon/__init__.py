"""Muon (Jordan et al., 2024): momentum, orthogonalised one whole matrix at a time."""
