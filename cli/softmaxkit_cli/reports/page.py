"""The report of `check` or `diff` as one HTML page, with no scripts and nothing to fetch."""

import html
from collections.abc import Iterable, Mapping, Sequence

from softmaxkit.verify.records import Comparison, Maps
from softmaxkit_cli.records import Record
from softmaxkit_cli.reports import findings, heat_maps, scatter
from softmaxkit_cli.reports.plain import printable

STYLE = """
:root { color-scheme: light dark; --dim: #6b7280; --line: #8884; --pass: #15803d; --fail: #c81e1e }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin-top: 2.6rem } h3 { font-size: 1rem; margin: 2rem 0 .5rem }
h1, h2, td { overflow-wrap: anywhere }
.pass, .fail, .error { color: white; font-weight: 700; padding: .1em .5em; border-radius: .25em; margin-right: .3em }
.pass { background: var(--pass) } .fail, .error { background: var(--fail) }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .15rem 1.2rem .15rem 0 }
th { color: var(--dim); font-weight: 400; white-space: nowrap } thead th { border-bottom: 1px solid var(--line) }
.number { text-align: right; white-space: nowrap }
.maps, .heads { display: grid; grid-template-columns: repeat(auto-fit, minmax(15rem, 1fr)); gap: 1.2rem }
.heads { grid-template-columns: repeat(auto-fill, minmax(7rem, 1fr)); gap: .6rem }
figure { margin: 0 } img { display: block; width: 100%; aspect-ratio: 1; image-rendering: pixelated;
  outline: 1px solid var(--line) }
.axes { display: grid; grid-template-columns: 1.3rem 1fr } .down { writing-mode: vertical-lr }
.across { grid-column: 2 }
.down, .across, .marks { display: flex; justify-content: space-between }
.scale { height: .6rem; margin-top: .4rem; position: relative } .legend { max-width: 22rem; margin-left: 1.3rem }
.split::after { content: ""; position: absolute; left: 50%; top: -3px; bottom: -3px; border-left: 2px solid }
.marks span { flex: 1 } .marks span:nth-child(2) { flex: 3; text-align: center }
.marks span:last-child { text-align: right }
.down, .across, .marks, .key { color: var(--dim); font-size: .85rem; white-space: nowrap } .key { white-space: normal }
.key i { display: inline-block; width: .8em; height: .8em }
svg { width: 100%; max-width: 52rem; font-size: 12px } svg text { fill: var(--dim) } .grid { stroke: var(--line) }
.passes, .fails { stroke: #3b82f6; stroke-width: 4; stroke-linecap: round; opacity: .7 } .fails { stroke: #e31a1c }
.limit { stroke: var(--fail); stroke-dasharray: 5 4 }
.bar { width: min(24rem, 40vw) } .bar div { background: #3b82f6; height: 1.1em; margin-top: .15em }
"""
KEY = ((heat_maps.NOTHING, "0 on a log scale, or -inf"), (heat_maps.NOT_A_NUMBER, "NaN"), (heat_maps.INFINITE, "+inf"))


def render(record: Record, pictured: Mapping[int, Comparison]) -> str:
    """`pictured` is by place in the record's tensors. Those are shown in full."""
    tensors, status = record["tensors"], record["status"]
    title = _text(f"softmaxkit {record['command']}: {findings.subject(record)}")
    parts = [f"<h1>{title}</h1>", f'<p><span class="{status}">{status.upper()}</span> {_text(record["summary"])}</p>']
    if len(tensors) > 1:
        parts.append(_table(*findings.overview(tensors)))
    for number, tensor in enumerate(tensors):
        if len(tensors) > 1 and number in pictured:
            parts.append(f"<h2>{_text(findings.label(tensor))}</h2><p>{_text(tensor['summary'])}</p>")
        if len(tensors) == 1 or number in pictured:
            parts += _details(tensor, pictured.get(number))
    parts.append(_facts(findings.closing(record)))
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{status.upper()}: {title}</title><style>{STYLE}</style>",
    ]
    return "\n".join([*head, *parts, "</html>\n"])


def _details(tensor: Record, comparison: Comparison | None) -> list[str]:
    parts = [_facts([*findings.diagnosis(tensor, in_full=True), *findings.remarks(tensor)])]
    for plot in comparison.plots if comparison is not None else ():
        parts += [
            f"<h3>{_text(plot.title)}</h3>",
            scatter.render(plot),
            '<p class="key">Red points fail.</p>' * bool(plot.fails.any()),
        ]
    if comparison is not None and (maps := comparison.maps):
        parts += [_maps(maps, ("A", "B") if "a" in tensor else ("expected", "observed")), _heads(maps)]
    parts += ["<h3>Statistics</h3>", _facts(findings.statistics(tensor)), _histogram(findings.histogram(tensor))]
    if worst := findings.worst_entries(tensor):
        parts.append(_table(findings.WORST_HEADINGS, worst))
    return [*parts, "<h3>What was compared</h3>", _facts(findings.identity(tensor))]


def _maps(maps: Maps, titles: tuple[str, str]) -> str:
    down, across = (
        f"<span>0</span><span>{name}</span><span>{length - 1:,}</span>"
        for name, length in zip(("rows", "entries of a row"), maps.extent, strict=True)
    )
    figures = "".join(
        f'<figure><figcaption class="legend">{one.title}</figcaption><div class="axes"><div class="down">{down}</div>'
        f'{_image(one)}<div class="across">{across}</div></div>{_scale(one.scale)}</figure>'
        for one in heat_maps.pictures(maps, titles)
    )
    key = " &ensp;".join(f'<i style="background: {colour}"></i> {meaning}' for colour, meaning in KEY)
    reading = "A cell shows the highest value under it."
    return f'<h3>All rows</h3><div class="maps">{figures}</div><p class="key">{reading} &ensp;{key}</p>'


def _heads(maps: Maps) -> str:
    if maps.heads is None:
        return ""
    pictures = (
        heat_maps.of_shares(f"head {head}" + " fails" * bool((shares > 1).any()), shares)
        for head, shares in enumerate(maps.heads)
    )
    figures = "".join(f"<figure><figcaption>{one.title}</figcaption>{_image(one)}</figure>" for one in pictures)
    reading = "Queries run down and their entries across. Each cell is the worst of the batch, in allowances."
    return f'<h3>Each head</h3><div class="heads">{figures}</div>{_scale(heat_maps.SHARES)}<p class="key">{reading}</p>'


def _image(picture: heat_maps.Picture) -> str:
    return f'<img alt="heat map of {picture.title}" src="{picture.address}">'


def _scale(scale: heat_maps.Scale) -> str:
    stops, marks = ", ".join(scale.stops), "".join(f"<span>{mark}</span>" for mark in scale.marks)
    bar = f'<div class="scale{" split" * scale.is_split}" style="background: linear-gradient(to right, {stops})"></div>'
    return f'<div class="legend">{bar}<div class="marks">{marks}</div></div>'


def _histogram(bins: Iterable[tuple[str, float]]) -> str:
    rows = "".join(
        f'<tr><th>{_text(label)}</th><td class="number">{part:.1%}</td>'
        f'<td class="bar"><div style="width: {max(part, 0.004 * (part > 0)):.1%}"></div></td></tr>'
        for label, part in bins
    )
    return rows and f'<table aria-label="histogram of errors">{rows}</table>'


def _facts(facts: Iterable[findings.Fact]) -> str:
    rows = "".join(f"<tr><th>{_text(label)}</th><td>{_text(value)}</td></tr>" for label, value in facts)
    return rows and f"<table>{rows}</table>"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        kinds = (' class="number"' * heading.startswith(">") for heading in headings)
        return "".join(f"<{tag}{kind}>{_text(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))

    head = line("th", (heading.removeprefix(">") for heading in headings))
    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead>{body}</table>"


def _text(value: str) -> str:
    return html.escape(printable(value))
