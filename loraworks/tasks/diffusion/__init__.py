"""Teaching Stable Diffusion from pictures."""
