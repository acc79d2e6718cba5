from softmaxkit_cli.reports.comparison import draw

__all__ = ["draw"]
