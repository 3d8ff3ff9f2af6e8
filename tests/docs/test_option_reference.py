"""docs/options.md is generated, and must follow the options."""

import runpy

from launching import CHECKOUT, FIXTURES

PAGE = CHECKOUT / "docs" / "options.md"


def test_the_page_is_up_to_date():
    generator = runpy.run_path(str(CHECKOUT / "docs" / "generate_options.py"))
    remedy = "docs/options.md is stale. Run: python docs/generate_options.py"
    assert PAGE.read_text(encoding="utf-8") == generator["render"](), remedy


def test_the_page_has_every_public_option():
    page = PAGE.read_text(encoding="utf-8")
    words = (FIXTURES / "public_surface.txt").read_text().split()
    options = {word for word in words if word.startswith("--")}
    # Not settings: help, and the parser's ways to append to a list or to switch a class.
    settings = {option for option in options if not option.endswith(("help", "print_config", "+", ":keep", ":discard"))}
    missing = [option for option in settings if f"`{option}`" not in page and f"`{option}." not in page]
    assert not missing
