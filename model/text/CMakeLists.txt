find_package(PkgConfig REQUIRED)
pkg_check_modules(TEXT_LIBS REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc)

turnout_library(text
    SOURCES added_tokens.cc bpe.cc chat_template.cc detokenizer.cc marked_text.cc normalizer.cc regex.cc
        stop_matcher.cc tokenizer.cc tokenizer_spec.cc utf8.cc
        jinja/filters.cc jinja/interpreter.cc jinja/json.cc jinja/lexer.cc jinja/operators.cc jinja/parser.cc
        jinja/print.cc jinja/strings.cc jinja/value.cc
    DEPS PkgConfig::TEXT_LIBS nlohmann_json::nlohmann_json)
