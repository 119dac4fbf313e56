"""The one-shot commands as Python functions. They raise exceptions on errors, and never print or exit."""

from proftail.api.arrow_loader import load, load_batches
from proftail.api.comparison_builder import compare
from proftail.api.report_builder import report
from proftail.api.timeline_builder import timeline
from proftail.common.errors import UserError
from proftail.config.settings import Settings

__all__ = ["Settings", "UserError", "compare", "load", "load_batches", "report", "timeline"]
