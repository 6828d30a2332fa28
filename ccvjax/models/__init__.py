"""Ready-made networks, their published weights, text generation and LoRA."""

from ccvjax.models.decoder import Decoder, Experts
from ccvjax.models.delta import Delta
from ccvjax.models.generation import generate
from ccvjax.models.gpt2 import GPT2
from ccvjax.models.lora import LoRA, add_lora, merge_lora
from ccvjax.models.pretrained import from_pretrained
from ccvjax.models.resnet import ResNet
from ccvjax.models.rotary import Rotary
from ccvjax.models.vit import ViT

__all__ = [
    "GPT2",
    "Decoder",
    "Delta",
    "Experts",
    "LoRA",
    "ResNet",
    "Rotary",
    "ViT",
    "add_lora",
    "from_pretrained",
    "generate",
    "merge_lora",
]
