"""Galleries of enrolled identities, and searching them."""
