"""The parts of an HTML page: one file without scripts, in which all text is escaped."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

from matplotlib.figure import Figure

from epitool.report.style import FIGURE_WIDTH, render_figure

_STYLESHEET = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: white; max-width: 60rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ddd; margin-top: 2.4rem } nav { margin-top: 2.4rem }
nav ol { columns: 16rem; margin: .3rem 0 } a { color: #005a8e }
article { border: 1px solid #ddd; border-radius: 4px; padding: .6rem 1rem; margin: .8rem 0 }
article h3 { margin: 0; font-size: 1.05rem } article p { margin: .6rem 0 0 }
.tag { border-radius: 3px; padding: .1rem .5rem; font-weight: 600; white-space: nowrap }
.good { background: #007a58; color: white } .bad { background: #b34700; color: white }
.caution { background: #ffe9a8 } .plain { background: #e8e8e8 }
dl { background: #f6f6f6; padding: .6rem 1rem; font-size: .88rem; columns: 24rem }
dl div { break-inside: avoid; padding: .1rem 0 } dt { font-weight: 600 }
dt, dd { display: inline; margin: 0 }
figure { margin: 1.6rem 0 } img { max-width: 100% }
figcaption { color: #444; font-size: .9rem; margin-bottom: .4rem }
.wide { overflow-x: auto } table { border-collapse: collapse; font-size: .88rem }
th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid #e5e5e5;
  overflow-wrap: normal; font-variant-numeric: tabular-nums }
td { white-space: nowrap } details td { white-space: normal }
summary { cursor: pointer }
"""
_PAGE_WIDTH = 60  # rem


@dataclass(frozen=True)
class CaptionedFigure:
    title: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Section:
    title: str
    figures: Sequence[CaptionedFigure]
    terms: Mapping[str, str] = field(default_factory=dict)  # added to the page's definitions


def render_value(value: object) -> str:
    if value is None:
        return "&ndash;"
    if isinstance(value, list | tuple):
        return ", ".join(map(render_value, value))
    if isinstance(value, float):
        return f"{value:.3f}" if value == 0 or abs(value) >= 0.001 else f"{value:.2g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else escape(str(value))


def render_table(header: Iterable[str], html_rows: Iterable[Iterable[str]]) -> str:
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in html_rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<div class=wide><table>{body}</table></div>"


def render_captioned_figure(number: int, captioned: CaptionedFigure) -> str:
    svg = io.BytesIO()
    render_figure(captioned.figure, svg, "svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    width = _PAGE_WIDTH * captioned.figure.get_figwidth() / FIGURE_WIDTH
    title = escape(captioned.title)
    return (
        f"<figure><figcaption><b>Figure {number}. {title}.</b> {escape(captioned.caption)}"
        f'</figcaption><img alt="{title}" style="width: {width:.1f}rem" src="{source}"></figure>'
    )


def render_terms(terms: Mapping[str, str]) -> str:
    entries = "".join(
        f"<div><dt>{escape(term)}.</dt> <dd>{escape(definition)}</dd></div>"
        for term, definition in terms.items()
    )
    return f"<dl>{entries}</dl>"


def render_document(page_title: str, bodies: Mapping[str, str], result_count: int) -> str:
    """Render sections from their HTML by title. The contents follow the first `result_count`."""
    links = "".join(
        f"<li><a href=#section{index}>{escape(title)}</a></li>"
        for index, title in enumerate(bodies)
    )
    blocks = [
        f"<section id=section{index}><h2>{escape(title)}</h2>\n{body}</section>"
        for index, (title, body) in enumerate(bodies.items())
    ]
    # The table of contents follows the results, so that the page starts with them.
    blocks.insert(result_count, f"<nav><b>Contents</b><ol>{links}</ol></nav>")
    head = [
        f"<!doctype html><html lang=en><meta charset=utf-8><title>{escape(page_title)}</title>",
        '<meta name=viewport content="width=device-width, initial-scale=1">',
        f"<style>{_STYLESHEET}</style><h1>{escape(page_title)}</h1>",
    ]
    return "\n".join([*head, *blocks, "</html>\n"])
