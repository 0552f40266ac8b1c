# Faults of vLLM 0.35.0's chat path, parsers and structured output. Agents' sessions find them, also with no GPU.

- subject: vllm
  layer: e2e and not throughput
  patched: true
  suspect: agents_under_traffic and mtp
  changes:
    # As before https://github.com/vllm-project/vllm/pull/39598, the parser handles one phase of a step's tokens.
    arguments-lost-in-the-step-that-names-the-tool:
      file: parser/engine/parser_engine.py
      old: "existing.function.arguments = tc.function.arguments"
      new: "pass"
    # As before https://github.com/vllm-project/vllm/pull/44297, the drafts after the end of reasoning get no mask.
    grammar-starts-a-step-after-the-reasoning:
      file: v1/structured_output/__init__.py
      old: "        if num_spec_tokens <= 0:\n            return _NO_SPEC_TOKENS\n"
      new: "        if num_spec_tokens <= 0 or not spec_tokens_committed:\n            return ConstraintBounds(num_spec_tokens + 1, num_spec_tokens + 1)\n"
    # The other half of that fault, which doubles the first brace.
    grammar-misses-the-rest-of-that-step:
      file: v1/structured_output/__init__.py
      old: "request.request_id, new_token_ids[grammar_start:])"
      new: "request.request_id, [] if grammar_start else new_token_ids)"
    reasoning-lost-in-the-step-that-ends-it:
      file: parser/abstract_parser.py
      old: "            if reasoning_from_this_batch is not None:\n"
      new: "            if False:\n"
      suspect: agents_under_traffic and dense
    answers-share-one-parser:
      file: entrypoints/openai/chat_completion/serving.py
      old: "processor = processors[i]\n"
      new: "processor = processors[0]\n"
    tool-result-loses-its-id:
      file: renderers/chat_utils/chat_message.py
      old: 'if "tool_call_id" in parsed_msg:'
      new: "if False:"
    string-argument-becomes-a-number:
      file: parser/engine/parser_engine.py
      old: "coerced = coerce_to_schema_type(value, types)\n            if coerced is not value:"
      new: "coerced = int(value) if value.isdigit() else coerce_to_schema_type(value, types)\n            if coerced is not value:"
    streamed-argument-is-not-escaped:
      file: parser/qwen3.py
      old: "return json.dumps(text, ensure_ascii=False)[1:-1]"
      new: "return text"
    streamed-call-finishes-as-text:
      file: entrypoints/openai/chat_completion/stream_processor.py
      old: "self.tools_streamed = True"
      new: "self.tools_streamed = False"
    second-call-joins-the-first:
      file: tool_parsers/hermes_tool_parser.py
      old: "index=i,\n                            function=DeltaFunctionCall(arguments"
      new: "index=0,\n                            function=DeltaFunctionCall(arguments"
      suspect: agents_under_traffic and dense
