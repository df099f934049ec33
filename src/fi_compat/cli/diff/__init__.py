"""`fi-compat diff`: what changes between two builds, and what that does to each model."""

import argparse

from fi_compat.cli import engines, flags, lineup, sources
from fi_compat.cli.diff.comparison import Comparison
from fi_compat.spec import gpus


def add_to(add_parser: flags.AddParser) -> None:
    parser = add_parser(
        "diff",
        help="compare two builds without installing either",
        description="Compare two builds without installing either. Exits 1 if a model that "
        "--model names gets worse: a slower backend or routing, more calls, a new caveat, "
        "or a part of the engine that leaves FlashInfer.",
    )
    parser.add_argument("old", metavar="OLD", help=sources.KINDS)
    parser.add_argument("new", metavar="NEW", help="the same")
    flags.add_gpu(parser, "b200")
    flags.add_models(parser, "show all of those names, and exit 0")
    flags.add_format(parser)
    engines.add_flag(parser)
    parser.add_argument(
        "--direct", action="store_true", help="judge for code that calls FlashInfer itself"
    )
    parser.add_argument(
        "--strict", action="store_true", help="exit 1 if any model that is shown gets worse"
    )
    flags.add_styles(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    asked = lineup.read(options)
    gpu = gpus.named("b200" if options.gpu is None else options.gpu)
    old, new = sources.load(options.old), sources.load(options.new)
    judge = engines.judge_of(options, asked)
    verdicts = [*zip(judge(old, gpu), judge(new, gpu), strict=True)]
    found = Comparison(old, new, gpu, asked, options.direct, verdicts, options.tp)
    parts = (found.brief_parts if options.markdown else found.parts)(*flags.facts(options))
    flags.print_result(options, found.to_dict() | {"tp": options.tp, "ep": options.ep}, parts)
    return int(bool((options.model or options.strict) and (found.worse or asked.refused)))
