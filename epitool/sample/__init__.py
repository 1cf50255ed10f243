"""The measurements of one cell type, and the validation of their consistency."""
