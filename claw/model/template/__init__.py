"""The chat template: messages to ids, and ids back to a reply, in any family's markup."""

from claw.model.template.template import Template, written_ids

__all__ = ["Template", "written_ids"]
