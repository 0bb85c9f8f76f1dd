"""Stable Diffusion 1.x and XL: finding, loading and adapting them."""
