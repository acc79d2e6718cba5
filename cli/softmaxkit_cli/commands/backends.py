from softmaxkit_cli.commands import flags
from softmaxkit_cli.jobs.backends import BackendsJob

EXAMPLES = ("softmaxkit backends",)


def command(as_json: flags.AsJson = False) -> BackendsJob:
    """Show each engine's version and abilities, or how to install it."""
    return BackendsJob(as_json=as_json)
