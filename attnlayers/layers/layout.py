from ..ops import channels_last, merge_heads, split_qkv, to_map, to_tokens

__all__ = ["channels_last", "merge_heads", "split_qkv", "to_map", "to_tokens"]
