"""ResNets and ViTs of the Hugging Face hub, in the form of timm or transformers."""
