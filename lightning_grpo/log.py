"""The package's logger."""

import logging

# Under Lightning's, which shows INFO by default and which users already know how to silence.
log = logging.getLogger("lightning.pytorch.grpo")
