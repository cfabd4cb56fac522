"""Sphinx's settings for `make docs`."""

import logging
from importlib.metadata import version as installed

# A dependency of the theme turns on every package's INFO messages.
logging.disable(logging.INFO)

project = "pymc_nnbm"
release = installed(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# Formulas and links to headings are written as GitHub reads them, so that the pages work there too.
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

# The quote in x'Ax is a transpose.
smartquotes = False
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_param = False
napoleon_use_ivar = True
napoleon_use_rtype = False

html_theme = "furo"
html_show_copyright = False
# Lines of 100 characters then fit without scrolling.
html_theme_options = {"light_css_variables": {"code-font-size": "71%"}}
