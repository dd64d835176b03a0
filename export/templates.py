"""The detector of a template engine, for frames of another size than the embedded one's."""

from edgecap.engine import EncoderGraph
from edgecap.export.encoder import export_encoder
from edgecap.search import require_whole
from edgecap.training.config import EncoderConfig
from edgecap.training.encoders import create_encoder

DETECTOR = "facebook/detr-resnet-50"


def export_detector(side: int) -> EncoderGraph:
    require_whole("side", side, 256, 1344)  # below, it finds little; above, it has never seen a photo so large
    return export_encoder(create_encoder(EncoderConfig(name=DETECTOR, side=side)), "fp32")
