"""Builds each kind of panel, and adds what the SDK leaves out: query ids, a data source, legends and tooltips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, statetimeline, table
from grafana_foundation_sdk.builders import timeseries as series
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from rankwatch.schema.phases import OWN_PHASES, PAUSE_PHASES, WAITING_PHASES
from rankwatch.views.phase_styles import style_of

Panel = Any  # The SDK's panel builders have the same methods, and no base class that says so.
Words = Mapping[int, tuple[str, str]]  # A value's text and colour.

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
MIN_STEP = "10s"  # Makes a rate's window at least 40 s, which holds several steps of most jobs.
HEIGHT = 8  # Grafana's default, in grid rows.
# A phase or a use has the same colour everywhere. Work is green or blue, and waiting is red or orange.
COLOURS = {
    **{phase.value: style_of(phase).grafana for phase in (*OWN_PHASES, *WAITING_PHASES, *PAUSE_PHASES)},
    "useful": "green",
    "startup": "#8e8e8e",
    "stragglers": "red",
    "communication": "blue",
    "pauses": "purple",
    "restarts": "orange",
}


@dataclass(frozen=True)
class Column:
    title: str
    query: str
    unit: str
    words: Words | None = None


def lines(title: str, about: str, unit: str, queries: Mapping[str, str], *, floor: float | None = 0) -> Panel:
    """A line chart. `queries` maps each legend to its query. Lines named median or limit are dashed."""
    panel = _chart(title, about, unit, queries).fill_opacity(0)
    dashed = _set({"custom.lineStyle": {"fill": "dash", "dash": [10, 10]}, "color": _fixed("text")})
    for name in sorted(queries.keys() & {"median", "limit"}):
        panel.override_by_name(name, dashed)
    return panel if floor is None else panel.min(floor)


def stacked(title: str, about: str, unit: str, label: str, query: str) -> Panel:
    panel = _chart(title, about, unit, {f"{{{{{label}}}}}": query}).min(0).fill_opacity(70).line_width(0)
    for name, colour in COLOURS.items():
        panel.override_by_name(name, _set({"color": _fixed(colour)}))
    return panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL).group("A"))


def number(title: str, about: str, unit: str, query: str, words: Words | None = None) -> Panel:
    """A single figure: the latest value in the time range, so that a run which has ended still shows one."""
    panel = (
        _described(stat.Panel(), title, about, unit, [_query(query).range().legend_format(title)])
        .height(3)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.BACKGROUND if words else options.BigValueColorMode.NONE)
        .no_value("unknown")
    )
    return panel.mappings(_mappings(words)) if words else panel


def rows(title: str, about: str, labels: Sequence[str], columns: Sequence[Column], *, sort: str) -> Panel:
    """A table with a row for each set of labels. `sort` names a column, with a minus for descending."""
    queries = [_query(column.query).instant().format(PromQueryFormat.TABLE) for column in columns]
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if len(columns) > 1 else ["Value"]
    arrangement = {
        "excludeByName": {"Time": True},
        "indexByName": {name: index for index, name in enumerate([*labels, *values])},
        "renameByName": {value: column.title for value, column in zip(values, columns, strict=True)},
    }
    panel = (
        _described(table.Panel(), title, about, "string", queries)  # Or a run named 007 would show as 7.
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=arrangement))
        .sort_by([common.TableSortByFieldState().display_name(sort.lstrip("-")).desc(sort.startswith("-"))])
    )
    for column in columns:
        unknown = {"type": "special", "options": {"match": "null+nan", "result": {"text": "-"}}}
        shown = _coloured(_mappings(column.words)) if column.words else {"mappings": [unknown]}
        panel.override_by_name(column.title, _set({"unit": column.unit} | shown))
    return panel


def link_column(panel: Panel, column: str, title: str, url: str) -> Panel:
    return panel.override_by_name(column, _set({"links": [{"title": title, "url": url}]}))


def colour_column(panel: Panel, column: str, colours: Mapping[str, str]) -> Panel:
    results = {text: model.ValueMappingResult(color=colour) for text, colour in colours.items()}
    return panel.override_by_name(column, _set(_coloured([model.ValueMap(options=results)])))


def timeline(title: str, about: str, legend: str, query: str, words: Words) -> Panel:
    return (
        _described(statetimeline.Panel(), title, about, "none", [_query(query).range().legend_format(legend)])
        .mappings(_mappings(words))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color("text"))
        .merge_values(True)
        .legend(common.VizLegendOptions().show_legend(False))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.SINGLE))
    )


def heat_map(title: str, about: str, unit: str, legend: str, query: str) -> Panel:
    """A heat map with a row for each series."""
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").steps(64)
    return (
        _described(heatmap.Panel(), title, about, unit, [_query(query).range().legend_format(legend)])
        .calculate(False)
        .color(colours.fill("dark-orange").exponent(0.5).reverse(False))
        .rows_frame(heatmap.RowsHeatmapOptions().layout(options.HeatmapCellLayout.UNKNOWN))
        .y_axis(heatmap.YAxisConfig().axis_placement(options.AxisPlacement.LEFT))
        .cell_values(heatmap.CellValues().unit(unit))
        .tooltip(heatmap.HeatmapTooltip().mode(options.TooltipDisplayMode.SINGLE))
        .show_legend()
        .max_data_points(200)  # Cells a few pixels wide.
    )


def _chart(title: str, about: str, unit: str, queries: Mapping[str, str]) -> Panel:
    targets = [_query(query).range().legend_format(legend) for legend, query in queries.items()]
    legend = common.VizLegendOptions().show_legend(True).display_mode(options.LegendDisplayMode.LIST)
    return (
        _described(series.Panel(), title, about, unit, targets)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .legend(legend.placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
        .show_points(options.VisibilityMode.NEVER)
    )


def _described(panel: Panel, title: str, about: str, unit: str, queries: Sequence[prometheus.Dataquery]) -> Panel:
    targets = [query.ref_id(letter) for letter, query in zip(ascii_uppercase, queries, strict=False)]
    return panel.title(title).description(about).unit(unit).datasource(DATASOURCE).targets(targets).height(HEIGHT)


def _query(expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).datasource(DATASOURCE).interval(MIN_STEP)


def _mappings(words: Words) -> list[model.ValueMapping]:
    results = {str(value): model.ValueMappingResult(text=text, color=colour) for value, (text, colour) in words.items()}
    return [model.ValueMap(options=results)]


def _coloured(mappings: list[model.ValueMapping]) -> dict[str, object]:
    return {"mappings": mappings, "custom.cellOptions": {"type": "color-background"}}


def _fixed(colour: str) -> dict[str, str]:
    return {"mode": "fixed", "fixedColor": colour}


def _set(properties: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(id_val=name, value=value) for name, value in properties.items()]
