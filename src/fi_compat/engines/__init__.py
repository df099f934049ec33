"""Whether vLLM or SGLang can run on a FlashInfer build, read from the source of both.

Nothing here imports an engine, FlashInfer or torch. The plug-in and the command line both read it.
"""
