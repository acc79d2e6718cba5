"""The report of `check` or `diff` as one HTML page, with no scripts and nothing to fetch."""

import html
from collections.abc import Iterable, Mapping, Sequence

from softmaxkit.verify.records import Maps
from softmaxkit_cli.records import Record
from softmaxkit_cli.reports import findings, heat_maps
from softmaxkit_cli.reports.plain import printable

STYLE = """
:root { color-scheme: light dark; --dim: #6b7280; --line: #8884; --pass: #15803d; --fail: #c81e1e }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.25rem; font-weight: 500 } h2 { font-size: 1.05rem; margin-top: 2.2rem }
h1, h2, td { overflow-wrap: anywhere }
.pass, .fail, .error { color: white; font-weight: 700; padding: .1em .5em; border-radius: .25em; margin-right: .3em }
.pass { background: var(--pass) } .fail, .error { background: var(--fail) }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .15rem 1.2rem .15rem 0 }
th { color: var(--dim); font-weight: 400; white-space: nowrap } thead th { border-bottom: 1px solid var(--line) }
.number { text-align: right; white-space: nowrap }
.maps { display: grid; grid-template-columns: repeat(auto-fit, minmax(14rem, 1fr)); gap: 1rem }
figure { margin: 0 } img { display: block; width: 100%; aspect-ratio: 1; image-rendering: pixelated;
  outline: 1px solid var(--line) }
.scale { height: .5rem; margin-top: .4rem } .ends { display: flex; justify-content: space-between }
.ends, .key { color: var(--dim); font-size: .85rem } .key i { display: inline-block; width: .8em; height: .8em }
.bar { width: min(24rem, 40vw) } .bar div { background: #3b82f6; height: 1.1em; margin-top: .15em }
"""
KEY = ((heat_maps.NOTHING, "0 on a log scale, or -inf"), (heat_maps.NOT_A_NUMBER, "NaN"), (heat_maps.INFINITE, "+inf"))


def render(record: Record, maps: Mapping[int, Maps]) -> str:
    """`maps` is by place in the record's tensors. Those are shown in full."""
    tensors, status = record["tensors"], record["status"]
    parts = [f'<h1><span class="{status}">{status.upper()}</span> {_text(record["summary"])}</h1>']
    if len(tensors) > 1:
        parts.append(_table(*findings.overview(tensors)))
    for number, tensor in enumerate(tensors):
        if len(tensors) > 1 and number in maps:
            parts.append(f"<h2>{_text(findings.label(tensor))}</h2><p>{_text(tensor['summary'])}</p>")
        if len(tensors) == 1 or number in maps:
            parts += _details(tensor, maps.get(number))
    parts.append(_facts(findings.closing(record)))
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{status.upper()}: softmaxkit {record['command']}</title><style>{STYLE}</style>",
    ]
    return "\n".join([*head, *parts, "</html>\n"])


def _details(tensor: Record, maps: Maps | None) -> list[str]:
    parts = [_facts(findings.causes(tensor))]
    if maps:
        parts.append(_maps(maps, ("A", "B") if "a" in tensor else ("expected", "observed")))
    parts += [_facts(findings.statistics(tensor)), _histogram(findings.histogram(tensor))]
    if worst := findings.worst_entries(tensor):
        parts.append(_table(findings.WORST_HEADINGS, worst))
    return [*parts, _facts(findings.identity(tensor))]


def _maps(maps: Maps, titles: tuple[str, str]) -> str:
    figures = "".join(
        f'<figure><figcaption>{one.title}</figcaption><img alt="heat map of {one.title}" src="{one.address}">'
        f'<div class="scale" style="background: linear-gradient(to right, {", ".join(one.scale)})"></div>'
        f'<div class="ends"><span>{one.low}</span><span>{one.high}</span></div></figure>'
        for one in heat_maps.pictures(maps, titles)
    )
    key = " &ensp;".join(f'<i style="background: {colour}"></i> {meaning}' for colour, meaning in KEY)
    reading = "Rows run down and their entries across. A cell shows the largest value under it."
    return f'<div class="maps">{figures}</div><p class="key">{reading} &ensp;{key}</p>'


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
