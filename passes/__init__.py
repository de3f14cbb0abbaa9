"""Program-to-program rewrites."""
