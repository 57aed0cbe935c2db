# llama-cpp-python forces this on, though it loads none of what it builds. That would double the time.
set(LLAMA_BUILD_COMMON OFF)
