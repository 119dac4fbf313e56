"""The result of `compare` in three formats: a text page, flat tables and a JSON document."""

from dataclasses import dataclass
from typing import Any

from proftail.aggregation.offline.comparison.thresholds import Comparison
from proftail.common.table import Table
from proftail.exporters.reports import comparison_tables, tables
from proftail.exporters.reports.comparison_text import describe_verdict


@dataclass(frozen=True)
class ComparisonReport:
    """The result of `compare`. `str()` returns the page that the command prints."""

    comparison: Comparison
    top: int | None
    warnings: list[str]

    @property
    def passed(self) -> bool:
        """Whether the comparison has no failing finding."""
        return not self.comparison.findings

    @property
    def verdict(self) -> str:
        """The PASS, CAUTION or FAIL text that ends the page."""
        return " ".join(describe_verdict(self.comparison))

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--format json` prints. Each list of records is valid input for
        `pandas.DataFrame`.
        """
        return comparison_tables.build_json_document(self.comparison, self.top) | {"warnings": self.warnings}

    def build_flat_tables(self) -> list[Table]:
        """Return the tables that `--format csv` can print, non-empty ones first."""
        flat_tables = comparison_tables.build_flat_tables(self.comparison, self.top)
        return sorted(flat_tables, key=lambda table: not table.rows)

    def build_page(self) -> list[Table | str]:
        """Return the paragraphs and tables of the text and Markdown output."""
        return comparison_tables.build_page(self.comparison, self.top)

    def __str__(self) -> str:
        return tables.render_page(self.build_page())
