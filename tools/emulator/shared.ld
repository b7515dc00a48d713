/* Marks the bounds of all __shared__ arrays. A section that the linker would mark by itself must
   have a C name, and AddressSanitizer leaves those unguarded. */
SECTIONS {
  .emulated_shared : {
    HIDDEN(shared_begin = .);
    *(.emulated_shared)
    HIDDEN(shared_end = .);
  }
} INSERT AFTER .data;
