"""What the plug-in does alike in vLLM and in SGLang."""
