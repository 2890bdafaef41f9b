// Reads back what to_json writes. Every field of a report survives the round trip.
#pragma once

#include "radiance/check/report.hpp"

namespace radiance {

/// Throws an InputError that names the cause.
Report report_from_json(std::string_view text);

std::string to_json(const Result& result);
Result result_from_json(std::string_view text);

}  // namespace radiance
