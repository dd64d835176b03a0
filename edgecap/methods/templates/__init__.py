"""Templates (BabyTalk, Kulkarni et al. 2011): a detector's things, colours and relations fill a user's sentences."""

from edgecap.methods.templates.method import Templates

__all__ = ["Templates"]
