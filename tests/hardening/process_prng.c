/* bcryptprimitives.dll, which Windows 10 has and Wine 8 lacks. libvips needs this one function. */
unsigned char SystemFunction036(void *data, unsigned long size); /* RtlGenRandom */

__declspec(dllexport) int ProcessPrng(void *data, unsigned long long size) {
    return SystemFunction036(data, size);
}
