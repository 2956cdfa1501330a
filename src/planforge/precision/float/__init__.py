"""FP16 and BF16: where casts go, and which nodes must stay in FP32."""
