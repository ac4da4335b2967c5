"""Apply what a style sheet says about how a text reads: what is hidden, raised or set apart."""

from contextlib import suppress
from typing import Any

_READ = {"display", "visibility", "vertical-align", "float", "margin-right", "padding-right"}
_READ |= {"list-style", "list-style-type"}


class Styles:
    def __init__(self, sheets: list[str]) -> None:
        import cssselect2
        import tinycss2

        self._matcher, self._is_empty = cssselect2.Matcher(), True
        rules = (rule for sheet in sheets for rule in tinycss2.parse_stylesheet(sheet))
        for rule in rules:
            if rule.type != "qualified-rule" or not (declared := _declared(rule.content)):
                continue
            if "~" in rule.prelude:  # The library would recurse through all of a chapter's blocks.
                continue
            with suppress(cssselect2.SelectorError, NotImplementedError):
                for selector in cssselect2.compile_selector_list(rule.prelude):
                    self._matcher.add_selector(selector, declared)
                    self._is_empty = False

    def inline(self, root: Any) -> None:
        """Write the rules that match each element into its `style`."""
        import cssselect2

        if self._is_empty:
            return
        for wrapper in cssselect2.ElementWrapper.from_html_root(root).iter_subtree():
            style: dict[str, str] = {}
            for *_, pseudo_element, declared in self._matcher.match(wrapper):
                style |= {} if pseudo_element else declared
            if style:
                if own := wrapper.etree_element.get("style"):
                    style |= _declared(own)
                text = ";".join(f"{name}:{value}" for name, value in style.items())
                wrapper.etree_element.set("style", text)


def _declared(block: Any) -> dict[str, str]:
    import tinycss2

    return {
        own.lower_name: tinycss2.serialize(own.value).strip()
        for own in tinycss2.parse_blocks_contents(block)
        if own.type == "declaration" and own.lower_name in _READ
    }
