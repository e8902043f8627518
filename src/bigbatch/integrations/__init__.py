"""Callbacks for third-party trainers. `lightning` and `transformers` require the extra of the same name."""
