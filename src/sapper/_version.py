"""The version of sapper, apart from the package, which names everything."""

__version__ = "0.3.0"
#: The oldest release whose unfinished audits this one resumes. It rises when a false proof or witness is fixed.
TRUSTED_SINCE = "0.2.0"
