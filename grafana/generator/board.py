"""What every dashboard has: variables, links, findings as annotations, and a grid."""

from collections.abc import Callable, Sequence
from itertools import count

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

from grafana.generator.panels import DATASOURCE, Panel
from grafana.generator.promql import SCRAPED

TAG = "rankwatch"
GRID_WIDTH = 24
MAX_ANNOTATED = 5  # Annotations for one kind of finding at one time. Hundreds of ranks can share a fault.


def board(
    name: str,
    title: str,
    about: str,
    select: Callable[..., str],
    variables: Sequence[dashboard.QueryVariable],
    layout: Sequence[Sequence[Panel]],
    since: str = "now-30m",
) -> model.Dashboard:
    """Build a dashboard. The panels in each line of `layout` share its width equally."""
    others = dashboard.DashboardLink(TAG).type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    builder = (
        dashboard.Dashboard(f"rankwatch / {title}")
        .uid(f"rankwatch-{name}")
        .description(about)
        .tags([TAG])
        .readonly()
        .time(since, "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(any_of(variable("job", "rankwatch_ranks_expected"), ".+").multi(True))
        .with_variable(any_of(variable("instance", 'rankwatch_ranks_expected{job=~"$job"}'), ".+").multi(True))
        .annotations([_findings(select, "critical", "red"), _findings(select, "warning", "orange")])
    )
    for further in variables:
        builder.with_variable(further)
    ids = count(1)
    for line in layout:
        for panel in line:
            builder.with_panel(panel.id(next(ids)).span(GRID_WIDTH // len(line)))
    return builder.build()


def variable(label: str, selector: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.title())
        .datasource(DATASOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def any_of(builder: dashboard.QueryVariable, pattern: str) -> dashboard.QueryVariable:
    """Give a variable the option "All", and select it by default."""
    return builder.include_all(True).all_value(pattern).current(model.VariableOption(text="All", value="$__all"))


def run_variable() -> dashboard.QueryVariable:
    return variable("run", f"rankwatch_ranks_expected{{{SCRAPED}}}")


def url(name: str, *labels: str) -> str:
    """The URL of a dashboard for a table's row, with these labels of the row as its variables."""
    chosen = "".join(f"&var-{label}=${{__data.fields.{label}:percentencode}}" for label in labels)
    return f"/d/rankwatch-{name}?${{datasource:queryparam}}&${{__url_time_range}}{chosen}"


def _findings(select: Callable[..., str], severity: str, colour: str) -> dashboard.AnnotationQuery:
    findings = select("finding_open", f'severity="{severity}"')
    return (
        dashboard.AnnotationQuery()
        .name(f"{severity.title()} findings")
        .datasource(DATASOURCE)
        .icon_color(colour)
        .expr(
            f'label_replace(topk by (run, kind) ({MAX_ANNOTATED}, {findings} == 1), "who", "rank $1", "rank", "(.+)")'
        )
        .step("10s")
        .title_format("{{kind}} in {{run}}")
        .tag_keys("who,node")
    )
