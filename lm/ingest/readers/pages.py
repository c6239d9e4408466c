"""The text that a reader came to a web page for, with its code and tables."""

import html
import re
from typing import Any

_UNSEEN = (
    "//title | //script | //style | //template | //svg | //select | //iframe | //noscript"
    " | //*[@hidden and @hidden!='until-found' and not(@role='tabpanel')]"
    " | //nav | //*[@role='navigation' or @role='search' or contains(@class, 'mw-editsection')]"
    " | //button[contains(@class, 'copy') or contains(@id, 'copy')]"
    " | //a[starts-with(@href, '#')][normalize-space()='¶' or normalize-space()='§'"
    " or normalize-space()='#' or starts-with(normalize-space(), 'Skip to')]"
)
_MAIN = "self::main or @role='main'"
_CONTENT = ("main", "article", "blockquote", "figure")
_MENU = re.compile(
    r"\b(nav|navbar|navigation|navheader|navfooter|navbox|menu|sidebar|breadcrumbs?|toc|header"
    r"|banner|aside|complementary|pagination|share|social|related|footer)\b"
)
_FOOTER = re.compile(r"(^| )((site|page|main|global)-?)?(footer|contentinfo|colophon)( |$)")
_BANNER = re.compile(
    r"\b(cookies?|consent|gdpr|newsletter)-?(banner|bar|consent|notice|popup|modal|dialog|signup)"
    r"\b|\b(onetrust|cybotcookiebot|cc-window)|(^| )(ads?|advert(isement)?)( |$)"
)
_MAY_BE_A_BANNER = re.compile(r"\b(cookies?|consent|gdpr|dialog|modal|popup|newsletter)\b")
_ASKS_CONSENT = re.compile(r"(?i)\b(we|site|website) (also )?uses? (\w+ ){0,3}cookies")
_BOXES = ("div", "p", "ul", "table", "form", "section", "dialog", "aside", "header", "footer")
LONGEST_FURNITURE = 1500  # characters of a banner or a footer
_LONGEST_REQUEST = 400  # for consent, in a box that is not named for it
_LONGEST_CAPTION = 70  # A longer paragraph is prose.
# Drawn in columns, a table is mostly spaces. inscriptis runs the others together, or hides them.
_BLOCKS = (
    *("table", "tr", "caption", "head", "dl", "dt", "dd", "details", "summary", "section"),
    *("article", "aside", "header", "footer", "figure", "figcaption", "address", "fieldset"),
)


def visible_text(page: str, has_furniture: bool = True) -> str:
    """Furniture is what a site puts around each page: menus, banners and footers."""
    import lxml.html
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig

    # libxml2 would stop at the first page's end, and drop the code in a wiki's CDATA.
    page = re.sub(r"(?i)</(html|body)\s*>", "", page)
    page = re.sub(
        r"(?s)<!\[CDATA\[(.*?)(\]\]>|$)", lambda m: f"<pre>{html.escape(m[1])}</pre>", page
    )
    # XHTML may close these at once. HTML would take all that follows for their content.
    page = re.sub(r"(?i)<(script|style|title|iframe|textarea)\b[^<>]*/>", "", page)
    parser = lxml.html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True)
    root = lxml.etree.fromstring(page.encode(), parser) if page.strip() else None
    if root is None:
        return ""
    for element in root.xpath(_UNSEEN):
        # A tag that is never closed holds the rest of the page.
        if element is not root and not element.xpath(f".//*[{_MAIN}]"):
            element.drop_tree()
    if has_furniture:
        root = _without_furniture(root)
    _simplify(root)
    lxml.etree.strip_tags(root, "font")  # Old pages never close it, and so nest too deep.
    text = Inscriptis(root, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, text.split("\n")))).strip()


def _without_furniture(root: Any) -> Any:
    order = {element: n for n, element in enumerate(root.iter())}
    prose = [order[p] for p in root.iter("p") if _length(p) > _LONGEST_CAPTION] or [0]
    whole = _length(root)
    waiting = [(child, False) for child in root]
    while waiting:
        element, in_content = waiting.pop()
        amid_prose = prose[0] < order[element] < prose[-1]
        is_box = element.tag in _BOXES
        if is_box and _is_furniture(element, in_content, amid_prose) and _length(element) < whole:
            whole -= _length(element)
            element.drop_tree()
        elif element.tag != "pre":
            in_content |= element.tag in _CONTENT or element.get("role") == "main"
            waiting += [(child, in_content) for child in element.iterchildren("*")]
    main = root.xpath(f"//*[{_MAIN}][not(ancestor::*[{_MAIN}])]")
    if len(main) != 1 or 4 * _length(main[0]) < whole:
        return root
    if not main[0].xpath(".//h1 | .//h2") and (titles := main[0].xpath("preceding::h1[1]")):
        titles[0].tail = main[0].text
        main[0].text = None
        main[0].insert(0, titles[0])
    main[0].tail = None
    return main[0]


def _is_furniture(element: Any, in_content: bool, amid_prose: bool) -> bool:
    """A name is no proof, since a restaurant has a menu and a recipe has cookies."""
    names = (element.tag, *(element.get(key, "") for key in ("id", "class", "role")))
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]+\b)|_+", "-", " ".join(names)).lower()
    is_named = _MENU.search(name) or _BANNER.search(name) or _MAY_BE_A_BANNER.search(name)
    if (in_content and not is_named) or "footnote" in name:
        return False
    if element.xpath(f"descendant-or-self::*[{_MAIN} or self::article or self::h1 or self::pre]"):
        return False
    links = element.findall(".//a[@href]")
    length = _length(element)
    linked = sum(map(_length, links))
    if _BANNER.search(name) or (_MENU.search(name) and 2 * linked > length):
        return True
    if length < LONGEST_FURNITURE:
        if _FOOTER.search(name) and not in_content:
            return True
        has_button = element.xpath(".//button | .//input[@type='submit' or @type='button']")
        asks = _ASKS_CONSENT.search(element.text_content())
        if _MAY_BE_A_BANNER.search(name) and (has_button or asks):
            return True
        is_short_request = asks and (links or has_button) and length < _LONGEST_REQUEST
        if is_short_request and not (in_content or amid_prose):
            return not element.xpath(".//div | .//h2 | .//p[2]")
    # A menu with no name is a run of short links, before or after the prose.
    if in_content or amid_prose or len(links) < 3 or not 0.8 * length < linked < 20 * len(links):
        return False
    return all(len(words.split()) < 3 for words in element.xpath(".//text()[not(ancestor::a)]"))


def _simplify(root: Any) -> None:
    """Into the few elements that inscriptis lays out as prose."""
    for code in root.xpath(".//pre[not(ancestor::pre)]"):
        for line in code.xpath(
            ".//br | .//div | .//li | code[following-sibling::node()[1][self::code]]"
        ):
            if not (line.text_content() + (line.tail or "")).endswith("\n") or line.tag == "br":
                line.tail = f"\n{line.tail or ''}"
        code.text = code.text_content()
        del code[:]
    for row in list(root.iter("tr")):
        cells = list(row.iterchildren("td", "th"))
        is_layout = sum(_length(cell) > 0 for cell in cells) < 2 or row.xpath(".//table | .//pre")
        for cell in cells:
            if [child.tag for child in cell] == ["p"]:
                cell[0].tag = "span"
            cell.tag = "div" if is_layout else "span"
            if not is_layout and cell is not cells[-1]:
                cell.tail = " | "
    for power in root.iter("sup"):
        if re.fullmatch(r"[-−+]?\d+|[a-z]", power.text or "") and not len(power):
            power.text = f"^{power.text}"
    for block in list(root.iter(*_BLOCKS, "td", "th")):
        block.tag = "div"


def _length(element: Any) -> int:
    return len("".join(element.text_content().split()))
