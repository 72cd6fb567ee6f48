// UTF-8 checks and character stepping.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace turnout {

bool IsValidUtf8(std::string_view bytes);
// Replaces each broken character with U+FFFD, as Unicode recommends and Python and Rust do.
std::string ToValidUtf8(std::string_view bytes);
// The length of the suffix that more bytes could still turn into a character: 0 to 3.
size_t UnfinishedUtf8Bytes(std::string_view bytes);

// The rest take valid UTF-8.

// Returns the character at `offset`, and moves `offset` past it.
char32_t NextChar(std::string_view text, size_t& offset);
// Returns the character before `offset`, and moves `offset` to its start.
char32_t PreviousChar(std::string_view text, size_t& offset);
size_t CountChars(std::string_view text);
std::string CharToUtf8(char32_t c);

// Unicode's White_Space property.
bool IsWhiteSpace(char32_t c);

}  // namespace turnout
