extern "C" int error_code() { return 3; }
