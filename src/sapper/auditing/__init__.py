"""Plan an audit, run it, and hold its result."""

from sapper.auditing.knowledge import KnowledgeComparison, compare_knowledge
from sapper.auditing.result import AuditResult
from sapper.auditing.runner import audit

__all__ = ["AuditResult", "KnowledgeComparison", "audit", "compare_knowledge"]
