"""Finds what a crawled alt-text says about its picture, from the text alone."""

import html
import re
from collections import Counter
from urllib.parse import unquote

from .junk_words import EMPTY, JOINING, SELLING

_LONGEST = 4000  # far more than a prompt takes of it
_EXTENSION = r"\.(?:jpe?g|png|gif|webp|avif|bmp|tiff?|heic|svg)\b"
_AGENCY = (
    r"getty ?images|shutterstock|istock(?:photo)?|alamy|dreamstime|depositphotos|123rf|adobe stock"
)
_STOCK = (
    r"(?:(?:royalty[- ]free|high[- ]res(?:olution)?|premium|free) ){0,3}"
    r"(?:stock[- ]?(?:photo(?:graphy?)?|image|picture|illustration|vector|foto|bild)s?"
    r"|royalty[- ]free(?: (?:photo|image|picture)s?)?|fotos? de (?:stock|archivo)|стоковое фото)"
)
# As a part of a sentence it is no label: "holding a stock photo", "rolling stock image of".
_STOCK_IN_A_SENTENCE = (
    rf"(?<=\w) (?:(?:an?|the|this|his|her|their|of|for) {_STOCK}\b"
    rf"|{_STOCK} (?:of|in|on|at|with|is|are)\b)"
)
_NUMBER = r"(?:[ :–—-]{0,3}(?:(?:image|photo) )?(?:id|no\.?)?[ :#]{0,3}\d{3,})?"
_BEFORE_A_CREDIT = r"(?:[(|/©–—-]|\bvia\b) ?(?:(?:photo|image|credit): )?"
_AFTER_A_CREDIT = r"(?:\)|(?= ?(?:$|[,.|–—-])))"
_TO_ENLARGE = r"(?:to|for)(?: a)? (?:enlarge|zoom|expand|view|see|larger|full)\b[\w -]{0,25}$"
_PICTURE = "(?:image|photo|picture)"
# Each pattern is searched for only in a text that has one of the clues before it, to save time.
_BOILERPLATE = [
    (re.compile(clues), re.compile(pattern, re.IGNORECASE))
    for clues, pattern in (
        (r"://|www\.|data:", r"(?:(?:blob:)?https?://|www\.|data:image/)\S+"),
        (r"[/\\]", rf"(?<!\S)(?:\S*[/\\]\S*{_EXTENSION}\S*|[\w.-]+\.(?:com|net|org)/\S*)"),
        (r"\.\w", r"^[\w.-]+\.(?:com|net|org|info|co\.\w\w)$"),
        (r"\d{4}", rf"^_?(?-i:[A-Z]{{2,4}})[_-]?\d{{4,}}(?=$|{_EXTENSION})"),
        ("share|pin|cart", r"^(?:share (?:on|to|via) \w+|pin it|add to cart)$"),
        (r"[{%]", r"\$?\{\{?[\w .|$]*\}\}?|%\w+%"),
        ("<", r"</?(?:img|br|p|a|b|i|span|div)(?: [^<>]*)?/?>"),
        (
            "stock|royalty|archivo|сток",
            rf"(?P<kept>{_STOCK_IN_A_SENTENCE})|(?:^an? |\b){_STOCK}\b(?: of\b)?{_NUMBER}",
        ),
        (_AGENCY, rf"{_BEFORE_A_CREDIT}(?:{_AGENCY})\b(?:\.com)?{_NUMBER}{_AFTER_A_CREDIT}"),
        (_AGENCY, rf"^(?:{_AGENCY})[ _-]?(?:\d\w*)?(?=$|{_EXTENSION})"),
        (" of |/", rf"\b(?:{_PICTURE}|slide) #?\d+ (?:of|/) \d+(?= ?(?:$|[:|–—-]))"),
        ("click|tap ", rf"\b(?:click|tap)(?: here| (?:on )?(?:the )?{_PICTURE})? {_TO_ENLARGE}"),
        ("result|:", r"^(?:image (?:result for|may contain:)|file:)"),
        ("rights", r"\ball rights reserved\b"),
        ("img|dsc|pxl|dji", r"\b(?:img|dsc[nf]?|pxl|dji)[_ -]?\d{3,}[\d_-]*"),
        (r"[x×] ?\d", r"\b\d{3,4} ?[x×] ?\d{3,4}(?: ?px)?(?=$|\.\w+$)"),
        ("#", r"(?:(?<!\S)#\w+\s*){3,}"),
        (r"\.\w", _EXTENSION),
    )
]
_EMPTY_BRACKETS, _LOOSE_MARKS = re.compile(r"[(\[][ ,.]*[)\]]"), " ,;:|/–—©-"
_FILE_NAME = re.compile(rf"(?i)\S+{_EXTENSION}")
_WORD = re.compile(r"[^\W_]+")
_LETTERS_OR_DIGITS = re.compile(r"\d+|\D+")
_DESIGNATION = re.compile(r"[A-Z]\d{0,3}-?[A-Z]?\d{1,3}[A-Z]?")  # of a plane, a car or a galaxy
_BETWEEN_KEYWORDS = re.compile("[,;|，、]")


def useful_part(alt: str) -> str:
    """The text less its boilerplate. Empty for a file name, a stand-in or a row of keywords."""
    text = " ".join(html.unescape(alt[:_LONGEST]).split())
    cut, lower = text, text.lower()
    for clues, pattern in _BOILERPLATE:
        if clues.search(lower):
            cut = pattern.sub(lambda found: found.groupdict().get("kept") or " ", cut).strip()
    words = _WORD.findall(cut.casefold())
    if _says_nothing(cut, words) or _is_keywords(cut, words):
        return ""
    if cut == text:
        return alt
    if _FILE_NAME.fullmatch(text):
        cut = " ".join(word for word in re.split("[ _+-]", unquote(cut)) if not _is_serial(word))
    cut = " ".join(_EMPTY_BRACKETS.sub("", cut).split())
    return cut.removesuffix(" .").replace(" ,", ",").strip(_LOOSE_MARKS)


def _says_nothing(text: str, words: list[str]) -> bool:
    if " " not in text and any(map(_is_serial, words)):
        # The short groups of a UUID or of a made-up name are no words either.
        words = [word for word in words if len(word) > (2 if word.isalpha() else 4)]
    runs = (
        run for word in words if not _is_serial(word) for run in _LETTERS_OR_DIGITS.findall(word)
    )
    is_empty = (run in EMPTY or run.isdigit() or (len(run) == 1 and run.isascii()) for run in runs)
    return all(is_empty) and not _DESIGNATION.fullmatch(text)


def _is_serial(word: str) -> bool:
    """A hash, or a number from a camera or a database."""
    runs = _LETTERS_OR_DIGITS.findall(word)
    is_numbered = any(len(run) > 4 and run.isdigit() for run in runs)
    return word.isascii() and (is_numbered or (len(word) > 7 and len(runs) > 3))


def _is_keywords(text: str, words: list[str]) -> bool:
    joining, selling = (sum(map(kind.__contains__, words)) for kind in (JOINING, SELLING))
    if 8 * joining > len(words):
        return False
    if selling >= 3 and 6 * selling >= len(words):
        return True
    if joining:
        return False
    if selling and len(words) >= 10 and text.isascii():
        return True
    repeats = max(Counter(word for word in words if len(word) > 2).values(), default=0)
    phrases = [phrase.split() for phrase in _BETWEEN_KEYWORDS.split(text) if phrase.strip()]
    # In a list of people, each has two words and a capital.
    common = sum(len(phrase) == 1 or not phrase[0][0].isupper() for phrase in phrases)
    is_row = common >= 5 and sum(map(len, phrases)) <= 3 * len(phrases)
    return is_row or (repeats >= 3 and 4 * repeats >= len(words) > 6)
