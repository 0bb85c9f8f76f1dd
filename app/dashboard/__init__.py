"""The dashboard: static pages that use the public routes alone."""
