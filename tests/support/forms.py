"""Reads pages as a browser without scripts would."""

from html.parser import HTMLParser


class _Fields(HTMLParser):
    def __init__(self):
        super().__init__()
        self.values, self.select, self.area = {}, None, None

    def handle_starttag(self, tag, attributes):
        own = dict(attributes)
        name = None if "disabled" in own else own.get("name")
        if tag == "select":
            self.select = name
        elif tag == "textarea":
            self.area = name
        elif tag == "option" and self.select and "selected" in own:
            self.values.setdefault(self.select, []).append(own["value"])
        elif tag == "input" and name and own.get("type") != "submit":
            is_box = own.get("type") in ("checkbox", "radio")
            if not is_box or "checked" in own:
                self.values.setdefault(name, []).append(own.get("value", "on" if is_box else ""))

    def handle_data(self, text):
        if self.area:
            self.values[self.area], self.area = [text.removeprefix("\n")], None


def form_values(response):
    """What the page's forms would post as they stand, as lists by name."""
    fields = _Fields()
    fields.feed(response.text)
    return fields.values
