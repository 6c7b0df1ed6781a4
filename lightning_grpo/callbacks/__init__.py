"""Optional help for a run. Any subset works, in any order, and training is right with none."""

from lightning_grpo.callbacks.completion_logger import CompletionLogger
from lightning_grpo.callbacks.curriculum import Curriculum
from lightning_grpo.callbacks.dtype_alignment import DtypeAlignment
from lightning_grpo.callbacks.export_model import ExportModel
from lightning_grpo.callbacks.memory_autotune import MemoryAutotune
from lightning_grpo.callbacks.vision_chunking import VisionChunking

__all__ = ["CompletionLogger", "Curriculum", "DtypeAlignment", "ExportModel", "MemoryAutotune", "VisionChunking"]
