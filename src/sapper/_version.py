"""The version of sapper, apart from the package, which names everything."""

__version__ = "0.3.0"
#: The oldest releases whose unfinished audits this one resumes: any audit, and one whose threat has relations.
#: They rise when a false proof or witness is fixed.
TRUSTED_SINCE, RELATIONS_TRUSTED_SINCE = "0.2.0", "0.3.0"
