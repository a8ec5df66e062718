"""From Markdown, text, HTML, PDF and Word files to passages."""

from data_builders.documents.reading import is_documents, read_documents

__all__ = ["is_documents", "read_documents"]
