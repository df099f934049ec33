"""SGLang's decisions."""

from fi_compat.engines.decision import Decision

DECISIONS: tuple[Decision, ...] = ()
