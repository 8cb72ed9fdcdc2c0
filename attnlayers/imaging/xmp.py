"""Editing an XMP packet so that it is true of an enlarged picture."""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.dom import expatbuilder
from xml.dom.minidom import Element
from xml.parsers.expat import ExpatError

LOCATION = re.compile(
    r"gps|location|latitude|longitude|altitude|:(city|state|provincestate|country\w*)$", re.IGNORECASE
)
# Properties that announce data which a camera stores after the picture, or in a second packet.
_ATTACHMENTS = {
    "the video of the motion photo": re.compile("MotionPhoto|MicroVideo"),
    "the HDR gain map": re.compile("^hdrgm:|HDRGainMap"),
    "the depth map": re.compile("^GDepth:|^GImage:"),
    "the extended XMP": re.compile("HasExtendedXMP"),
}
_DIRECTORY = re.compile("Container:Directory")  # the list of those attachments
_ORIENTATION = re.compile("^tiff:Orientation$")


class Edited(NamedTuple):
    packet: bytes | None
    had_location: bool
    left_out: list[str]


def edit(packet: bytes, keep_location: bool) -> Edited:
    """Remove the orientation, which has been applied, the attachments' tags and, unless it is kept, the location."""
    try:
        document = expatbuilder.parseString(packet.rstrip(b"\0"), namespaces=False)
    except (ExpatError, LookupError, ValueError):
        return Edited(None, False, ["the XMP, which is not valid XML"])
    elements = document.getElementsByTagName("*")
    attachments = [name for name, pattern in _ATTACHMENTS.items() if any(_properties(elements, pattern))]
    had_location = any(_properties(elements, LOCATION))
    unwanted = [*_ATTACHMENTS.values(), _DIRECTORY, _ORIENTATION, *([] if keep_location else [LOCATION])]
    found = dict.fromkeys(each for pattern in unwanted for each in _properties(elements, pattern))
    for element, attribute in found:
        if attribute:
            element.removeAttribute(attribute)
        elif element.parentNode:
            element.parentNode.removeChild(element)
    edited = "".join(node.toxml() for node in document.childNodes).encode() if found else packet
    return Edited(edited, had_location, attachments)


def _properties(elements: list[Element], pattern: re.Pattern) -> Iterator[tuple[Element, str]]:
    """XMP writes a property as an element, or as an attribute, whose name is then given too."""
    for element in elements:
        if pattern.search(element.tagName):
            yield element, ""
        for name, _ in element.attributes.items():
            if pattern.search(name) and not name.startswith("xmlns"):
                yield element, name
