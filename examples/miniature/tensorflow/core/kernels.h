#pragma once

extern "C" {
int add(int a, int b);
int snappy_header();
int snappy_library();
int has_clock();
}
