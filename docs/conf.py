"""The documentation site's configuration. `make docs` builds it."""

import epitool

project = "epitool"
release = epitool.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_typehints = "none"
suppress_warnings = ["misc.highlighting_failure"]  # Pygments has no lexer for csv
html_theme = "furo"
html_title = f"epitool {release}"
html_show_copyright = False
