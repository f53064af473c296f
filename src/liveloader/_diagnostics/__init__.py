"""What is slow or wrong in any loader."""

from .diagnosing import diagnose
from .results import Diagnosis, Finding
from .sheet import contact_sheet

__all__ = ["Diagnosis", "Finding", "contact_sheet", "diagnose"]
