"""HTML as a tree, so that whatever is put in it is text, and can never be taken for markup."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`tag("p.note", "text", aria_label="x")`: a class may follow the name, after a dot."""
    name, _, classes = name.partition(".")
    element = Element(name, {"class": classes} if classes else {})
    for attribute, value in attributes.items():
        element.set(attribute.replace("_", "-"), str(value))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def document(head: Iterable[Child], body: Iterable[Child]) -> bytes:
    page = tag(
        "html", tag("head", tag("meta", charset="utf-8"), *head), tag("body", *body), lang="en"
    )
    text = "<!doctype html>\n" + tostring(page, "unicode", method="html") + "\n"
    return text.encode(errors="backslashreplace")
