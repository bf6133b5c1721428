"""Times every kernel call of a run, and reports where the time goes."""

from tilert.profile.report import Profile, measure

__all__ = ["Profile", "measure"]
